include: _flores_yaml
task: steer_flores_sw_prompted
dataset_kwargs: {language: sw, name: Swahili, prompted: true}
