include: _xwinograd_yaml
task: steer_xwinograd_ja
dataset_kwargs: {data_set: xwinograd, language: ja}
