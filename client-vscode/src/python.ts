/** Chooses the Python that runs the server, and the one whose packages the user's code imports. */

import { PythonExtension } from "@vscode/python-extension";
import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { homedir } from "node:os";
import * as path from "node:path";
import * as vscode from "vscode";

export const ISOLATED = ["-I", "-S"];

const NAMES = ["python3", "python", "python3.14", "python3.13", "python3.12", "python3.11", "python3.10", "py"];

export interface Pythons {
  runtime: string;
  /** May be too old to be the runtime, or of another architecture. */
  project: string;
}

export async function findPythons(launcher: string, log: vscode.LogOutputChannel): Promise<Pythons | undefined> {
  const chosen = fromSetting() ?? (await fromPythonExtension());
  for (const runtime of new Set([...(chosen ? [chosen] : []), ...onPath()])) {
    const obstacle = await probe(runtime, launcher);
    if (!obstacle) {
      return { runtime, project: chosen ?? runtime };
    }
    log.info(`${runtime} cannot run the server: ${obstacle}`);
  }
  return undefined;
}

export async function onInterpreterChange(listener: () => void): Promise<vscode.Disposable | undefined> {
  return (await pythonExtension())?.environments.onDidChangeActiveEnvironmentPath(listener);
}

function fromSetting(): string | undefined {
  // In Restricted Mode, VS Code itself withholds a workspace's value of this setting.
  const setting = vscode.workspace.getConfiguration("torchwise").get<string>("interpreter")?.trim();
  if (!setting) {
    return undefined;
  }
  const folder = firstFolder()?.uri.fsPath ?? homedir();
  const expanded = setting.replace("${workspaceFolder}", folder).replace(/^~(?=[\\/])/, homedir());
  const found = /[\\/]/.test(expanded) ? path.resolve(folder, expanded) : (onPath([expanded])[0] ?? expanded);
  return isAllowed(found) ? found : undefined;
}

async function fromPythonExtension(): Promise<string | undefined> {
  const environments = (await pythonExtension())?.environments;
  const active = environments?.getActiveEnvironmentPath(firstFolder()?.uri);
  return active && (await environments?.resolveEnvironment(active))?.executable.uri?.fsPath;
}

async function pythonExtension(): Promise<PythonExtension | undefined> {
  // It is optional, and `api()` throws without it.
  return vscode.workspace.isTrusted ? PythonExtension.api().catch(() => undefined) : undefined;
}

function onPath(names = NAMES): string[] {
  const folders = (process.env.PATH ?? "").split(path.delimiter).filter((folder) => path.isAbsolute(folder));
  const suffix = process.platform === "win32" ? ".exe" : "";
  const candidates = names.flatMap((name) => folders.map((folder) => path.join(folder, name + suffix)));
  return candidates.filter((file) => existsSync(file) && isAllowed(file));
}

function isAllowed(file: string): boolean {
  return vscode.workspace.isTrusted || !vscode.workspace.getWorkspaceFolder(vscode.Uri.file(file));
}

function firstFolder(): vscode.WorkspaceFolder | undefined {
  return vscode.workspace.workspaceFolders?.[0];
}

/** Why this Python cannot run the server, if it cannot. */
function probe(python: string, launcher: string): Promise<string | undefined> {
  const options = { cwd: path.dirname(launcher), timeout: 20_000 };
  return new Promise((resolve) => {
    execFile(python, [...ISOLATED, launcher, "--probe"], options, (error, _, stderr) => {
      resolve(error ? stderr.trim() || error.message : undefined);
    });
  });
}
