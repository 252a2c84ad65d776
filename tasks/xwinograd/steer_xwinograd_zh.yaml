include: _xwinograd_yaml
task: steer_xwinograd_zh
dataset_kwargs: {data_set: xwinograd, language: zh}
