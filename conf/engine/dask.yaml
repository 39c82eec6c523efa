_target_: lightning_text_buckets.cli.cluster.engines.dask_engine
address: null # of a scheduler, as in tcp://HOST:8786; null starts a cluster on this machine's loopback
workers: null # the processes of that cluster; null is one for each core
retries: 2 # how often Dask tries a unit again that has raised. It always does so for a worker that was lost
