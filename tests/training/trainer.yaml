trainer: ppo
batch_size: 32
beta: 5.0e-3
buffer_size: 512
epsilon: 0.2
hidden_units: 128
lambd: 0.95
learning_rate: 3e-4
max_steps: 5.0e4
normalize: true
num_epoch: 5
num_layers: 2
time_horizon: 64
sequence_length: 64
summary_freq: 1000
use_recurrent: false
memory_size: 8
behavioral_cloning:
  demo_path: ./demos/pendulum.demo
  strength: 0.5
  steps: 10000000
reward_signals:
  extrinsic:
    strength: 1.0
    gamma: 0.99
