method: dflash2
