include: _xwinograd_mc_yaml
task: steer_xwinograd_pt_mc
dataset_kwargs: {data_set: xwinograd, language: pt}
