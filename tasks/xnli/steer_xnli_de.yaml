include: _xnli_yaml
task: steer_xnli_de
dataset_kwargs: {data_set: xnli, language: de}
