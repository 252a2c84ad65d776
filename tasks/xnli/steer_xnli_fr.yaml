include: _xnli_yaml
task: steer_xnli_fr
dataset_kwargs: {data_set: xnli, language: fr}
