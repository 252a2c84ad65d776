include: _xwinograd_yaml
task: steer_xwinograd_pt
dataset_kwargs: {data_set: xwinograd, language: pt}
