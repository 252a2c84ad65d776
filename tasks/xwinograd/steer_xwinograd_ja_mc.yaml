include: _xwinograd_mc_yaml
task: steer_xwinograd_ja_mc
dataset_kwargs: {data_set: xwinograd, language: ja}
