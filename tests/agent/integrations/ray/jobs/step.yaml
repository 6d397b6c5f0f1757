step: __main__:train_step
