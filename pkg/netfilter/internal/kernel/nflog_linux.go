package kernel

import (
	"encoding/binary"
	"errors"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	logMsgPacket   = 0
	logMsgConfig   = 1
	logAttrCommand = 1
	logAttrMode    = 2
	logAttrPayload = 9
	logCommandBind = 1
	logCopyPacket  = 2
)

const logCopySize = 2048

// ReadLog takes over s, and calls handlers[i] with each packet that a rule
// logs to group i. The packet is valid only during the call.
func ReadLog(s Netlink, handlers ...func(packet []byte)) (*Reader, error) {
	var config []byte
	for group := range handlers {
		config = append(config, Netfilter(unix.NFNL_SUBSYS_ULOG, logMsgConfig, 0, unix.AF_UNSPEC, uint16(group),
			nl.NewRtAttr(logAttrCommand, []byte{logCommandBind}),
			nl.NewRtAttr(logAttrMode, append(binary.BigEndian.AppendUint32(nil, logCopySize), logCopyPacket, 0)))...)
	}
	if err := errors.Join(s.Send(config), unix.SetsockoptInt(int(s), unix.SOL_SOCKET, unix.SO_RCVBUF, 1<<20)); err != nil {
		s.Close()
		return nil, err
	}
	buf := make([]byte, 2*logCopySize)
	return NewReader(int(s), func(fd int) error {
		n, err := unix.Read(fd, buf)
		if err != nil {
			return err
		}
		messages, err := syscall.ParseNetlinkMessage(buf[:n])
		for _, m := range messages {
			if m.Header.Type != unix.NFNL_SUBSYS_ULOG<<8|logMsgPacket {
				continue
			}
			for kind, value := range Attrs(m.Data[nl.SizeofNfgenmsg:]) {
				if group := int(binary.BigEndian.Uint16(m.Data[2:])); kind == logAttrPayload && group < len(handlers) {
					handlers[group](value)
				}
			}
		}
		return err
	})
}
