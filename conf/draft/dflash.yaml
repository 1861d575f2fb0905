method: dflash
