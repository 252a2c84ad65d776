include: _xwinograd_yaml
task: steer_xwinograd_ru
dataset_kwargs: {data_set: xwinograd, language: ru}
