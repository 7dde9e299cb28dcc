/** Starts and stops the language server, and shows its state. */

import * as path from "node:path";
import * as vscode from "vscode";
import {
  DidChangeConfigurationNotification,
  ExecuteCommandRequest,
  LanguageClient,
  State,
} from "vscode-languageclient/node";
import type { RulePages } from "./pages";
import { findPythons, ISOLATED, type Pythons } from "./python";

const NO_PYTHON =
  `torchwise needs Python 3.10 to 3.14 for ${process.arch} and found none. ` +
  "Install one, or name it in the setting torchwise.interpreter.";

export class Server {
  private client: LanguageClient | undefined;
  private pythons: Pythons | undefined;
  /** Restarts wait for one another. */
  private queue = Promise.resolve();

  constructor(
    private readonly launcher: string,
    private readonly log: vscode.LogOutputChannel,
    private readonly status: vscode.LanguageStatusItem,
    private readonly pages: RulePages,
  ) {}

  restart(): Promise<void> {
    this.queue = this.queue.then(async () => {
      await this.stop();
      await this.start().catch((error: unknown) => {
        this.log.error(String(error));
        this.show("could not start", vscode.LanguageStatusSeverity.Error);
      });
    });
    return this.queue;
  }

  async stop(): Promise<void> {
    const client = this.client;
    this.client = undefined;
    await client?.dispose().catch((error: unknown) => {
      this.log.warn(String(error));
    });
  }

  async sendSettings(): Promise<void> {
    await this.queue;
    await this.client?.sendNotification(DidChangeConfigurationNotification.type, { settings: this.settings() });
  }

  async checkWorkspace(): Promise<void> {
    await this.queue;
    await this.client?.sendRequest(ExecuteCommandRequest.type, { command: "torchwise.runWorkspaceCheck" });
  }

  private async start(): Promise<void> {
    this.show("starting", vscode.LanguageStatusSeverity.Information, true);
    this.pythons = await findPythons(this.launcher, this.log);
    if (!this.pythons) {
      this.show("no Python found", vscode.LanguageStatusSeverity.Error);
      void offerSetting();
      return;
    }
    this.log.info(`Running on ${this.pythons.runtime}, with the packages of ${this.pythons.project}`);
    const args = [...ISOLATED, this.launcher, "server"];
    this.client = new LanguageClient(
      "torchwise",
      { command: this.pythons.runtime, args, options: { cwd: path.dirname(this.launcher) } },
      {
        documentSelector: [{ language: "python" }],
        initializationOptions: () => this.settings(),
        outputChannel: this.log,
        middleware: {
          handleDiagnostics: (uri, diagnostics, next) => {
            next(uri, this.pages.relink(diagnostics));
          },
        },
      },
    );
    this.client.onDidChangeState(({ newState }) => {
      if (newState === State.Running) {
        this.show("running", vscode.LanguageStatusSeverity.Information);
      } else if (newState === State.Stopped) {
        this.show("stopped", vscode.LanguageStatusSeverity.Warning);
      }
    });
    await this.client.start();
  }

  private settings(): object {
    const section = vscode.workspace.getConfiguration("torchwise");
    const keys = ["select", "extendSelect", "ignore", "inlayHints"];
    return { ...Object.fromEntries(keys.map((key) => [key, section.get(key)])), interpreter: this.pythons?.project };
  }

  private show(state: string, severity: vscode.LanguageStatusSeverity, busy = false): void {
    Object.assign(this.status, { text: `torchwise: ${state}`, detail: this.pythons?.project, severity, busy });
  }
}

async function offerSetting(): Promise<void> {
  if (await vscode.window.showErrorMessage(NO_PYTHON, "Open Setting")) {
    await vscode.commands.executeCommand("workbench.action.openSettings", "torchwise.interpreter");
  }
}
