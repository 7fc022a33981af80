package uplink

import (
	"errors"
	"io"
	"os"
	"strconv"
	"strings"
	"time"
)

// A socketList shows a sandbox's TCP sockets of one family, even after its
// last process has gone.
type socketList struct {
	// Reading counts is quick; reading table walks all of the machine's sockets.
	counts, table *os.File
}

func openSocketLists(pid int) (lists []socketList, err error) {
	dir := "/proc/" + strconv.Itoa(pid) + "/net/"
	for _, family := range []string{"", "6"} {
		counts, countsErr := os.Open(dir + "sockstat" + family)
		table, tableErr := os.Open(dir + "tcp" + family)
		list := socketList{counts, table}
		if err := errors.Join(countsErr, tableErr); err != nil {
			list.close()
			if family == "6" && errors.Is(err, os.ErrNotExist) { // a kernel without IPv6
				break
			}
			return lists, err
		}
		lists = append(lists, list)
	}
	return lists, nil
}

func (l socketList) close() { _, _ = l.counts.Close(), l.table.Close() }

func contents(file *os.File) string {
	var text strings.Builder
	_, _ = io.Copy(&text, io.NewSectionReader(file, 0, 1<<30)) // unreadable is as good as empty
	return text.String()
}

func (l socketList) empty() bool {
	counts := contents(l.counts)
	return strings.Contains(counts, "TCP: inuse 0 ") || strings.Contains(counts, "TCP6: inuse 0\n")
}

func (l socketList) undelivered() (total int) {
	for line := range strings.Lines(contents(l.table)) {
		if fields := strings.Fields(line); len(fields) > 4 {
			sendQueue, _, _ := strings.Cut(fields[4], ":")
			if size, err := strconv.ParseInt(sendQueue, 16, 32); err == nil && size > 1 { // a FIN counts as one
				total += int(size)
			}
		}
	}
	return total
}

// Drain waits for the kernel to deliver what the workload wrote before it
// ended, and gives up on a peer that has stopped reading. It reports whether
// any socket remains.
func (v *Veth) Drain() (remain bool) {
	start := time.Now()
	for last, lastAt := 0, start; ; time.Sleep(2 * time.Millisecond) {
		left := 0
		remain = false
		for _, list := range v.sockets {
			if !list.empty() {
				left, remain = left+list.undelivered(), true
			}
		}
		if left != last {
			last, lastAt = left, time.Now()
		}
		if left == 0 || time.Since(lastAt) > time.Second || time.Since(start) > 10*time.Second {
			return remain
		}
	}
}
