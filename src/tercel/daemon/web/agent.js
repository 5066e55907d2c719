// What the daemon says of its agent. A restart may change it, so each conversation asks again.

import { get } from "./api.js";

/** `guards_output` says that guards check what a person is shown. Until it is known, they might. */
export const agent = { tools: [], guards_output: true };

export const readAgent = async () => Object.assign(agent, await get("agent"));
