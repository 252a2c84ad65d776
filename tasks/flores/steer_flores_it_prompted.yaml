include: _flores_yaml
task: steer_flores_it_prompted
dataset_kwargs: {language: it, name: Italian, prompted: true}
