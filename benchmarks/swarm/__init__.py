"""Many readers and many sources on shaped links, beside gloo, ModelExpress and iperf3.

`cases` says what is measured, `lab` makes the hosts, and `nursery` forks processes onto them.
`ends` and `baselines` run there, timed by `rounds`. `table` and `plot` show the `results`.
"""
