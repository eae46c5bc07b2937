export default createWidget((root, requestAction, state, abortSignal) => createTreeView(root, requestAction, abortSignal));
