include: _xnli_yaml
task: steer_xnli_es
dataset_kwargs: {data_set: xnli, language: es}
