"""`load` from MinIO and from a cold disk, beside Run:ai, fastsafetensors and safetensors.

`sharing` and `race` say what is measured, on the hosts and processes of `rig`, and `table` shows
it. `ends` and `baselines` run on those hosts, and each fills a `destination` with the `weights`.
"""
