include: _xnli_mc_yaml
task: steer_xnli_fr_mc
dataset_kwargs: {data_set: xnli, language: fr}
