//go:build !linux

package conn

import (
	"net"
	"time"
)

// Off Linux the kernel's own rules decide when a host has vanished.

func setUserTimeout(*net.TCPConn, time.Duration) {}

func unanswered(*net.TCPConn) time.Duration { return 0 }

func reaches(*net.TCPConn) bool { return false }
