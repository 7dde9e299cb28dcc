/** The extension holds no analysis: it starts the server and wires up commands and settings. */

import * as vscode from "vscode";
import { openExample, RulePages, SHOW_RULE } from "./pages";
import { onInterpreterChange } from "./python";
import { Server } from "./server";
import { completeSettingsFiles } from "./settingsFiles";

let running: Server | undefined;

export async function activate(context: vscode.ExtensionContext): Promise<void> {
  const log = vscode.window.createOutputChannel("torchwise", { log: true });
  const status = vscode.languages.createLanguageStatusItem("torchwise", { language: "python" });
  status.name = "torchwise";
  status.command = { title: "Show Log", command: "torchwise.showLog" };
  const pages = new RulePages();
  const server = (running = new Server(context.asAbsolutePath("launch.py"), log, status, pages));

  const followInterpreter = async () => {
    const subscription = await onInterpreterChange(() => void server.restart());
    context.subscriptions.push(...(subscription ? [subscription] : []));
  };
  context.subscriptions.push(
    log,
    status,
    completeSettingsFiles(),
    vscode.commands.registerCommand(SHOW_RULE, (rule: string) => pages.show(rule)),
    vscode.commands.registerCommand("torchwise.openExample", () => openExample(context.extensionUri)),
    vscode.commands.registerCommand("torchwise.restart", () => server.restart()),
    vscode.commands.registerCommand("torchwise.checkWorkspace", () => server.checkWorkspace()),
    vscode.commands.registerCommand("torchwise.showLog", () => {
      log.show();
    }),
    vscode.workspace.onDidGrantWorkspaceTrust(() => Promise.all([server.restart(), followInterpreter()])),
    vscode.workspace.onDidChangeConfiguration(async (change) => {
      if (change.affectsConfiguration("torchwise.interpreter")) {
        await server.restart();
      } else if (change.affectsConfiguration("torchwise")) {
        await server.sendSettings();
      }
    }),
  );
  await Promise.all([server.restart(), followInterpreter()]);
}

export async function deactivate(): Promise<void> {
  await running?.stop();
}
