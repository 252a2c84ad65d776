include: _xnli_yaml
task: steer_xnli_zh
dataset_kwargs: {data_set: xnli, language: zh}
