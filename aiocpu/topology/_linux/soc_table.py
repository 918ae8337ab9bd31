"""Chips whose kernels may say too little. It is code, so that it loads wherever Python can import.

The facts are those that Paddle-Lite records, without its doubtful values, and corrected against
dumps of real phones. A row only fills what the machine's files leave unknown, and only if its CPU
count matches. Caches are in KiB. A pair is [big, little]; "" is unknown. `l2_cores` is the size
of a cluster, for the designs whose clusters share an L2.
"""

from typing import Any

ROWS: list[dict[str, Any]] = [
    {
        "names": ["kona"],
        "big": "4-7",
        "little": "0-3",
        "uarch": ["cortex-a77", "cortex-a55"],
        "l3": 4096,
        "features": "fp16 dotprod",
    },
    {
        "names": ["sm8150"],
        "big": "4-7",
        "little": "0-3",
        "uarch": ["cortex-a76", "cortex-a55"],
        "l1d": [64, 32],
        "l2": [256, 128],
        "l3": 2048,
        "features": "fp16 dotprod",
    },
    {
        "names": ["sdm845"],
        "big": "4-7",
        "little": "0-3",
        "uarch": ["cortex-a75", "cortex-a55"],
        "l1d": [64, 32],
        "l2": [256, 128],
        "l3": 2048,
        "features": "fp16",
    },
    {
        "names": ["sdm710"],
        "big": "6-7",
        "little": "0-5",
        "uarch": ["cortex-a75", "cortex-a55"],
        "l1d": [64, 32],
        "l2": [256, 128],
        "l3": 1024,
    },
    {
        "names": ["msm8998"],
        "big": "4-7",
        "little": "0-3",
        "uarch": ["cortex-a73", "cortex-a53"],
        "l1d": [64, 32],
        "l2": [2048, 1024],
        "l2_cores": 4,
    },
    {
        "names": ["msm8996"],
        "big": "2-3",
        "little": "0-1",
        "uarch": "kryo",
        "l1d": 24,
        "l2": [1024, 512],
        "l2_cores": 2,
    },
    {
        "names": ["sdm660", "sdm636"],
        "big": "4-7",
        "little": "0-3",
        "l1d": [64, 32],
        "l2": 1024,
        "l2_cores": 4,
    },
    {
        "names": ["msm8976"],
        "big": "4-7",
        "little": "0-3",
        "uarch": ["cortex-a72", "cortex-a53"],
        "l1d": 32,
        "l2": [1024, 512],
        "l2_cores": 4,
    },
    {
        "names": ["msm8953"],
        "big": "0-7",
        "uarch": "cortex-a53",
        "l1d": 32,
        "l2": 1024,
        "l2_cores": 4,
    },
    {
        "names": ["msm8939"],
        "big": "0-3",
        "little": "4-7",
        "uarch": "cortex-a53",
        "l1d": 32,
        "l2": [512, 256],
        "l2_cores": 4,
    },
    {
        "names": ["mt6797"],
        "big": "8-9",
        "little": "0-7",
        "uarch": ["cortex-a72", "cortex-a53"],
        "l1d": 32,
        "l2": [1024, 512],
        "l2_cores": [2, 4],
    },
    {
        "names": ["mt6799"],  # Its little cores mix Cortex-A53 and A35.
        "big": "8-9",
        "little": "0-7",
        "uarch": ["cortex-a73", ""],
    },
    {
        "names": ["mt6795", "mt6762", "mt6755t", "mt6755s", "mt6753", "mt6752", "mt6750"],
        "big": "0-7",
        "uarch": "cortex-a53",
    },
    {
        "names": ["mt6758", "mt6757", "mt6763", "mt6755m", "mt6755"],
        "big": "4-7",
        "little": "0-3",
        "uarch": "cortex-a53",
    },
    {
        "names": ["mt6771"],
        "big": "4-7",
        "little": "0-3",
        "uarch": ["cortex-a73", "cortex-a53"],
    },
    {
        "names": ["mt6765", "mt6739", "mt6738", "mt6737"],
        "big": "0-3",
        "uarch": "cortex-a53",
    },
    {
        "names": ["kirin980", "kirin990"],
        "big": "4-7",
        "little": "0-3",
        "uarch": ["cortex-a76", "cortex-a55"],
        "l1d": [64, 32],
        "l2": [512, 128],
        "l3": 4096,
        "features": "fp16 dotprod",
    },
    {
        "names": ["ft2000plus"],
        "big": "0-63",
        "l1d": 64,
    },
]
