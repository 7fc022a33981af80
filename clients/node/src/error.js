/** @import * as api from "./api.js" */

/** @implements {api.NsboxError} */
export class NsboxError extends Error {
  /**
   * @param {number} status
   * @param {string} code
   * @param {string} message
   * @param {unknown} [cause]
   */
  constructor(status, code, message, cause) {
    super(message, cause ? { cause } : undefined);
    this.name = "NsboxError";
    this.status = status;
    this.code = code;
  }
}
