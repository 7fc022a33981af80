//go:build linux

package mcptools

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
)

const maxMessage = 32 << 20

// Stdio returns the transport on standard input and output. It answers a line
// that is no message with an error, where the SDK's would end the sandbox.
func Stdio() mcp.Transport {
	messages, accepted := io.Pipe()
	go func() { accepted.CloseWithError(screen(os.Stdin, accepted, os.Stdout)) }()
	return &mcp.IOTransport{Reader: messages, Writer: os.Stdout, MaxLineLength: -1}
}

// screen writes each refusal at once, so a file keeps it apart from the SDK's replies.
func screen(in io.Reader, accepted io.Writer, replies *os.File) error {
	lines := bufio.NewReaderSize(in, 64<<10)
	for {
		line, readErr := readLine(lines)
		var err error
		if refusal := check(line); refusal != nil {
			err = json.NewEncoder(replies).Encode(map[string]any{"jsonrpc": "2.0", "error": refusal})
		} else if line = bytes.TrimSpace(line); len(line) > 0 {
			_, err = accepted.Write(append(line, '\n'))
		}
		if err != nil {
			return err
		}
		if readErr != nil {
			return readErr
		}
	}
}

// readLine keeps little more than maxMessage bytes of a longer line.
func readLine(lines *bufio.Reader) (line []byte, err error) {
	for {
		part, err := lines.ReadSlice('\n')
		if len(line) <= maxMessage {
			line = append(line, part...)
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return line, err
		}
	}
}

func check(line []byte) *jsonrpc.Error {
	switch {
	case len(line) > maxMessage:
		return &jsonrpc.Error{Code: jsonrpc.CodeInvalidRequest, Message: fmt.Sprintf("the message is above the limit of %d MiB", maxMessage>>20)}
	case len(bytes.TrimSpace(line)) == 0:
		return nil
	case !json.Valid(line):
		return &jsonrpc.Error{Code: jsonrpc.CodeParseError, Message: "the line is not JSON"}
	}
	if _, err := jsonrpc.DecodeMessage(line); err != nil {
		return &jsonrpc.Error{Code: jsonrpc.CodeInvalidRequest, Message: fmt.Sprintf("send one JSON-RPC message a line: %.200v", err)}
	}
	return nil
}
