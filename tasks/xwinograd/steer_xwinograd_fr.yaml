include: _xwinograd_yaml
task: steer_xwinograd_fr
dataset_kwargs: {data_set: xwinograd, language: fr}
