include: _flores_yaml
task: steer_flores_nl
dataset_kwargs: {language: nl, name: Dutch}
