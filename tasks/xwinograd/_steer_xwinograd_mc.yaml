group: steer_xwinograd_mc
task:
  - steer_xwinograd_en_mc
  - steer_xwinograd_fr_mc
  - steer_xwinograd_ja_mc
  - steer_xwinograd_pt_mc
  - steer_xwinograd_ru_mc
  - steer_xwinograd_zh_mc
aggregate_metric_list:
  - {metric: acc, weight_by_size: false}
metadata:
  version: 1.0
