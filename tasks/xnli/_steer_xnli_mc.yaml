group: steer_xnli_mc
task:
  - steer_xnli_de_mc
  - steer_xnli_en_mc
  - steer_xnli_es_mc
  - steer_xnli_fr_mc
  - steer_xnli_zh_mc
aggregate_metric_list:
  - {metric: acc, weight_by_size: false}
metadata:
  version: 1.0
