from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    """With `--enforce-eager`, vLLM's CPU worker never makes the buffers that a pipeline needs."""

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        # With speculation, vLLM 0.32 also reads this on the stages that have no drafter.
        vars(self.model_runner).setdefault("drafter", None)

    def compile_or_warm_up_model(self):
        runner = self.model_runner
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            runner.max_num_tokens, runner.dtype, runner.device
        )
        return super().compile_or_warm_up_model()
