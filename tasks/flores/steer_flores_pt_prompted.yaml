include: _flores_yaml
task: steer_flores_pt_prompted
dataset_kwargs: {language: pt, name: Portuguese, prompted: true}
