"""An FSDP2 job that clips its gradients, and whose host waits for the GPU every tenth step."""

# /// expect
# kind = "none"
# gpu = true
# wrapped = true
# ///
import cudakit as kit
import torch


def main():
    kit.start(eager=True)
    model = kit.sharded(kit.network())
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(100):
        optimizer.zero_grad()
        kit.kernel(0.1)
        model(torch.randn(16, 64, device="cuda")).square().mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 10 == 0:
            norm.full_tensor().item()
    kit.finish()


main()
