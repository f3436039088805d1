"""The check of W&B."""

from lmtrain.config.schema import WandbConfig
from lmtrain.distributed import ranks
from lmtrain.training.loggers.wandb import is_installed, wandb_mode


def check_wandb(options: WandbConfig) -> str:
    if ranks.place().rank:  # only the first rank logs
        return ""
    mode = wandb_mode(options.mode)
    if not is_installed():
        return f"{mode}: the package wandb isn't installed"
    if mode != "online":
        advice = ". To log online, run `wandb login` and leave WANDB_MODE unset"
        return mode + advice if options.mode == "auto" else mode
    import wandb  # takes a second

    wandb.login(prompt=False, verify=True)
    return "online: the server takes the key"
