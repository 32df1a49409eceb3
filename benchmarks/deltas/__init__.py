"""`publish(delta=True)`, beside whole pulls and beside XOR with zstd.

`trials` says what is measured, and `table` shows it. The `ends` and the `codec` run in processes
of their own, on a model that `steps` changes. `xor_zstd` is the other encoding. `finetune` stands
alone, and measures the steps of a real optimizer.
"""
