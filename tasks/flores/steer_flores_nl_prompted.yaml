include: _flores_yaml
task: steer_flores_nl_prompted
dataset_kwargs: {language: nl, name: Dutch, prompted: true}
