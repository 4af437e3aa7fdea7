package conn

import (
	"net"

	"github.com/verbline/verbline/internal/link/tcp"
)

// A selfContained socket is its own kernel, as one in memory is.
type selfContained interface {
	net.Conn
	tcp.Kernel
}

// kernelUnder returns what can deliver a socket's last bytes after the process has
// gone, or nil if nothing is known to.
func kernelUnder(socket net.Conn) tcp.Kernel {
	if bare := tcpUnder(socket); bare != nil {
		return tcpKernel{bare}
	}
	if own, ok := unwrapAs[selfContained](socket); ok {
		return own
	}
	return nil
}

type tcpKernel struct{ socket *net.TCPConn }

func (k tcpKernel) AllowPause() { setUserTimeout(k.socket, 0) }

func (k tcpKernel) Entrust() bool { return entrust(k.socket) }
