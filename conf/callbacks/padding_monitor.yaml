# Logs how much of each batch is padding.
padding_monitor:
  _target_: lightning_text_buckets.PaddingMonitor
