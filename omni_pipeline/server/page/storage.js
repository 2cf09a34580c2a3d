// What outlives a reload. A browser that blocks site data throws at any use of its storage, and the page works without.
export function recall(storage, name) {
  try {
    return window[storage].getItem(`omni_pipeline.${name}`) ?? "";
  } catch {
    return "";
  }
}

export function remember(storage, name, value) {
  try {
    window[storage].setItem(`omni_pipeline.${name}`, value);
  } catch {
    // It lasts until the reload.
  }
}
