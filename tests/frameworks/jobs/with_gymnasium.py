"""Two of gymnasium's workers. One catches its exception, and the main process raises it again."""

import gymnasium
import work


class Simulation(gymnasium.Wrapper):
    def __init__(self, index):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.index, self.steps = index, 0

    def step(self, action):
        work.step(self.steps, may_fail=self.index == 1)
        self.steps += 1
        return super().step(action)


if __name__ == "__main__":
    envs = gymnasium.vector.AsyncVectorEnv([lambda: Simulation(0), lambda: Simulation(1)])
    envs.reset(seed=0)
    for _ in range(work.STEPS):
        envs.step(envs.action_space.sample())
    envs.close()
