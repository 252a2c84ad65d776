include: _flores_yaml
task: steer_flores_pt
dataset_kwargs: {language: pt, name: Portuguese}
