"""OpenSpiel's MCTS bot for Connect Four, in the peers' environment. Each input line is a list of move histories,
and each output line lists its reply to each.

The settings are those of OpenSpiel's own example: one random rollout a simulation, UCT constant 2, solver on.
"""

import json
import sys

import pyspiel

simulations, seed = map(int, sys.argv[1:])
game = pyspiel.load_game("connect_four")
bot = pyspiel.MCTSBot(game, pyspiel.RandomRolloutEvaluator(1, seed), 2.0, simulations, 1000, True, seed, False)
for line in sys.stdin:
    replies = []
    for moves in json.loads(line):
        state = game.new_initial_state()
        for move in moves:
            state.apply_action(move)
        replies.append(bot.step(state))
    print(json.dumps(replies), flush=True)
