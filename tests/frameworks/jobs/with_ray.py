"""A Ray actor at work, beside one that has nothing to do. Both are children of Ray's daemon."""

import ray
import work


@ray.remote(num_cpus=0)
class Learner:
    def prepare(self):
        return True

    def train(self):
        for number in range(work.STEPS):
            work.step(number, may_fail=True)


ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20)
idle, learner = Learner.remote(), Learner.remote()
ray.get([idle.prepare.remote(), learner.prepare.remote()])
ray.get(learner.train.remote())
