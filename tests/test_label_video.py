"""The video example from end to end, beside a plain loop over the same steps."""

import json
import re

import pytest

from .example_runs import python
from .support import require, unavailable

FRAMES = 24
PLAIN_LOOP = f"""
import pathlib, sys, video_stages as v
clip, out = map(pathlib.Path, sys.argv[1:])
v.make_clip(clip, {FRAMES}, (320, 180), 200)
model = v.Classifier()
smoother = v.Smoother(model.labels)
with v.Encoder(out) as encoder:
    for frame in v.decode(clip):
        encoder.encode(v.caption(smoother.smooth(model.classify(frame))))
        print(frame.label.rpartition(" ")[0])
"""
COMPARE = """
import av, json, sys, numpy as np
ours, theirs = ({f.time: f.to_ndarray() for f in av.open(p).decode(video=0)} for p in sys.argv[1:])
gaps = [np.abs(picture.astype(int) - theirs[time])[:15].mean() for time, picture in ours.items()]
print(json.dumps([list(ours), list(theirs), max(gaps)]))
"""

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    require("av", "PIL", "torch", "transformers")
    folder = tmp_path_factory.mktemp("video")
    if (done := python("-c", PLAIN_LOOP, folder / "clip.mp4", folder / "plain.mp4")).returncode:
        unavailable(f"cannot run the model: {done.stderr.splitlines()[-1]}")
    return folder, done.stdout.splitlines()


def label(folder, *flags):
    done = python("label_video.py", folder / "clip.mp4", "--out", folder / "out.mp4", *flags)
    assert done.returncode == 0, done.stderr
    compared = python("-c", COMPARE, folder / "out.mp4", folder / "plain.mp4")
    return done.stdout, *json.loads(compared.stdout)


def test_a_file_gets_the_captions_of_a_plain_loop(plain):
    folder, labels = plain
    printed, times, all_times, gap_in_captions = label(folder)
    changes = [new for old, new in zip([None, *labels], labels, strict=False) if new != old]
    assert re.findall(r"(?m)^ +[\d.]+ s  (.*)", printed) == changes
    assert (times, len(times)) == (all_times, FRAMES)
    assert gap_in_captions < 1


def test_live_it_drops_frames_and_keeps_the_times_of_the_rest(plain):
    printed, times, all_times, _ = label(plain[0], "--live")
    assert set(times) < set(all_times) and times[-1] == all_times[-1]
    assert f"Dropped {FRAMES - len(times)}." in printed
