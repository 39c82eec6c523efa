_target_: lightning_text_buckets.cli.cluster.engines.LocalEngine
workers: null # processes on this machine; null is one for each core
