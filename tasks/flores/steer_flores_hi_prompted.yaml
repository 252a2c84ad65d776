include: _flores_yaml
task: steer_flores_hi_prompted
dataset_kwargs: {language: hi, name: Hindi, prompted: true}
