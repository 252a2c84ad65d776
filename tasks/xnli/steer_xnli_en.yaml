include: _xnli_yaml
task: steer_xnli_en
dataset_kwargs: {data_set: xnli, language: en}
