include: _xwinograd_yaml
task: steer_xwinograd_en
dataset_kwargs: {data_set: xwinograd, language: en}
