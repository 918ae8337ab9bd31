"""`map_array`. Its answer is the direct call's at every size, or it says why it cannot be."""
