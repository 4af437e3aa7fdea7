//go:build !linux

package conn

import "net"

// entrust is never asked off Linux, where no tail is agreed on.
func entrust(*net.TCPConn) bool { return false }
