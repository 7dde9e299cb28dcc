/** Opens rule pages and the example. */

import * as vscode from "vscode";

export const SHOW_RULE = "torchwise.showRule";

/** The server links each finding to a Markdown file, which VS Code would open as source. */
export class RulePages {
  private readonly files = new Map<string, vscode.Uri>();

  relink(diagnostics: vscode.Diagnostic[]): vscode.Diagnostic[] {
    for (const { code } of diagnostics) {
      if (typeof code === "object" && code.target.scheme === "file") {
        const rule = String(code.value);
        this.files.set(rule, code.target);
        code.target = vscode.Uri.from({ scheme: "command", path: SHOW_RULE, query: JSON.stringify([rule]) });
      }
    }
    return diagnostics;
  }

  async show(rule: string): Promise<void> {
    const file = this.files.get(rule);
    if (file) {
      await vscode.commands.executeCommand("markdown.showPreviewToSide", file);
    }
  }
}

/** As an untitled copy, so that fixes can be tried on it. */
export async function openExample(extension: vscode.Uri): Promise<void> {
  const bytes = await vscode.workspace.fs.readFile(vscode.Uri.joinPath(extension, "bundled", "example.py"));
  const content = Buffer.from(bytes).toString();
  const example = await vscode.workspace.openTextDocument({ language: "python", content });
  await vscode.window.showTextDocument(example, vscode.ViewColumn.Beside);
}
