step: __main__:Trainer.train_step
